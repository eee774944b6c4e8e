"""Records, dtypes, array adapters and errors. Nothing here touches a file."""
