"""From the text of a formula to a program on a grid: parsing, stencils and ghost points."""
