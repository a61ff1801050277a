"""From a link address to a hop: paths, multicast groups and connections."""
