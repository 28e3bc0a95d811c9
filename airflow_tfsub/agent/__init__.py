"""The program that runs inside every replica.

It ships as one zipapp and needs only Python 3.8 and the standard library, so its imports are all relative.
"""
