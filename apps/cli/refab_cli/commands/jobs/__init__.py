"""The commands that submit, show and change jobs and workflows."""
