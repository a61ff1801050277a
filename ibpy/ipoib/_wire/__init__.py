"""The formats on the wire: link addresses, the driver's own frames, and IP. No I/O."""
