"""What a process tells about itself: counts, history, probes, and the hooks that tracers use."""
