"""How a rank's transfers reach the other ranks."""
