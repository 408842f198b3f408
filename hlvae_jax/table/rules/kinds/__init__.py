"""The kinds of rule, one module each, and the containers of arrays that they operate on.

The module of a kind defines its `Rule` subclass and the function that detects it in the training
data. The detection of linear identities is long, and has a module of its own. Nothing in this
package depends on the schema or on a data frame.
"""
