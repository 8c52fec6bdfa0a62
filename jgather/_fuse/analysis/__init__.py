"""What the equations of a region mean, and which of their axes run over edges."""
