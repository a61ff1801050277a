"""What carries MADs: the kernel, the ibsim simulator, or memory."""
