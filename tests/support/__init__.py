"""What tests, the benchmark and the chaos run share. Nothing here imports pytest."""
