"""A DHCP client for the link (RFC 2131), with the changes that InfiniBand needs (RFC 4390)."""
