"""The files that Ascend's CANN writes."""
