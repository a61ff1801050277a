"""The socket provider: a handshake over TCP, for devices and networks without rdma_cm."""
