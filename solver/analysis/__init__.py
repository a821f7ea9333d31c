"""What-if analyses and trace replay. Every count comes from a valid placement."""
