"""Completion queues, queue pairs and shared receive queues."""
