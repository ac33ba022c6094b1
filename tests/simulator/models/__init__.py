"""Host models of what device headers do in PTX."""
