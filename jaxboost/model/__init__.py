"""The fitted model and its file format.

`model.Model` is what users see. It keeps its arrays in `contents.Contents`, gets its margins from
one of the two `learners`, and turns them into predictions with a `link`.
"""
