"""The kernel's side of the link: the TUN device, its routes and its namespace."""
