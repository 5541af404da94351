"""The names by which stored files know our classes. They stay the same wherever a class moves."""

import keras

# A `.keras` file has `<package>><class>`, and each class writes its package out.
register = keras.saving.register_keras_serializable
