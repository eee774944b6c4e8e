"""The elements of a tensor beside what they should be, for `adump show` and for the page."""
