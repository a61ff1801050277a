"""Devices and their ports: finding, opening, capabilities and events."""
