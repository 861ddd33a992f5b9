"""Job keys: ssh between the nodes of a job, which lands inside the job."""
