"""From a user's files to a checked Graph and its inputs."""
