"""The file store, which holds uploads, environments and the files that jobs take and make."""
