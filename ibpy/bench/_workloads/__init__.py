"""The load that a node makes and checks: through the IP link, or on a bare queue pair."""
