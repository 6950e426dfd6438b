"""What is taken from Inductor, and changed in it. Importing Inductor takes seconds, so this file
imports nothing, and only a compile imports the others but `runtime` and `user_config`.
"""
