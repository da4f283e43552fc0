"""Fits a band's scale and centre to the tuning fields, which the quantile never sees."""
