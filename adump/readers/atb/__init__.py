"""The folders that msprobe writes for ATB, the operator library under MindIE."""
