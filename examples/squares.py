"""Submits an array from Python, waits for it and reads each job's output."""

from refab import Client

client = Client()
array = client.submit("echo $((REFAB_ARRAY_INDEX * REFAB_ARRAY_INDEX))", array="1-4", name="squares")
client.wait(array.id)
for job in client.jobs(array.id):
    print(job.id, job.state, client.logs(job.id).decode().strip())
