"""Many runs at once: sweeps, their scores, and reports that set them beside published ones."""
