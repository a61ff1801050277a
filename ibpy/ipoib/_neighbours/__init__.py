"""From a next hop's IP address to its link address: ARP and IPv6 neighbour discovery."""
