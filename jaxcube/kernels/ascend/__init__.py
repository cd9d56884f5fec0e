"""The schedules of the Ascend model, which charge every tile that they hold to a buffer."""
