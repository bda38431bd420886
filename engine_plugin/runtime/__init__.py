"""Setting a group up, and the peer link that its calls then run on."""
