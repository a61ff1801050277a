"""RDMA for Python, from the verbs up to a working IP link."""
