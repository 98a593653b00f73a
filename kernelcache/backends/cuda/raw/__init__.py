"""CUDA source that someone else wrote, made into a recipe that holds all of its inputs."""
