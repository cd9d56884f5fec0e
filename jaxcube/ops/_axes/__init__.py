"""From any leading axes, sharded or not, to the arrays of fixed rank that a device sees."""
