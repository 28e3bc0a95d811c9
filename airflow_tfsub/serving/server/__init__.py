"""The built-in model server, which speaks TensorFlow Serving's REST API.

It ships as a zipapp and runs on the replica's Python (3.8 or later, with TensorFlow), so its imports are relative.
"""
