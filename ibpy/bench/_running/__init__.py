"""The coordinator: takes the nodes through a plan, and keeps what they measure."""
