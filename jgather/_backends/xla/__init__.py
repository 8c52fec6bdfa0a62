"""Every primitive in pure `lax`: for accelerators, exports, and wherever XLA beats a kernel."""
