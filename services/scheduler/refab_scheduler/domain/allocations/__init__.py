"""The resources that the scheduler holds on nodes, and the assignment of jobs to them."""
