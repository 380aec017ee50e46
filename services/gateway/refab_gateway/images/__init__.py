"""Device images: choosing one for a job, building one, and removing the files of unused ones."""
