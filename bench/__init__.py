"""Speed against the peers. `python -m bench` prints the ratios."""
