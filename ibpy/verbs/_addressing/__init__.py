"""From a peer or a path to what the device takes: address vectors and handles."""
