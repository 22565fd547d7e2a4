"""The two ways in which a plan runs Inductor: just in time through Dynamo, or ahead of time as a library."""
