"""What keeps a sampler whole among threads, processes and interrupts."""
