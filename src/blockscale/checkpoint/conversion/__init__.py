"""From a checkpoint to a new model folder: a plan from the headers, then the transfer."""
