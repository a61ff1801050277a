"""What a run measured, what follows from that, and the file that holds it."""
