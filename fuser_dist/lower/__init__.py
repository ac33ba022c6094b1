"""From a segmented graph to a host program: memory orders, launches and collectives."""
