"""Devices, protection domains, memory, queues, addresses and events."""
