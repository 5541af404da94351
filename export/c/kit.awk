# Reads a header that `rb.export.to_c` wrote, and prints kit.h. That gives its functions, types and
# sizes fixed names, so that the kit's programs suit any model, whatever its layers are called.

/^#define .*_SIZE [0-9]+$/ { size[++sizes] = $3 }  # each argument's, then the stored state's
/^#define .*_TAIL [0-9]/ { looks_ahead = 1 }
/^} .*_state;$/ { prefix = $2; sub(/_state;$/, "", prefix) }
prefix && index($0, "int " prefix "_step(") == 1, /;$/ { prototype = prototype $0 }

END {
  arguments = split(prototype, parameter, ",") - 1  # The state comes first.
  for (i = 1; i <= arguments; i++) {
    inputs += sub(/const /, "", parameter[i + 1])
    split(parameter[i + 1], words, " ")
    type[i] = words[1]
  }
  if (inputs < 1 || inputs > 2 || arguments != inputs + 1) {
    print FILENAME ": expected a step with one input, at most one target, and one output" \
      > "/dev/stderr"
    exit 1
  }
  learns = inputs == 2
  print "#include \"" FILENAME "\""
  print "#define KIT_LEARNS " learns
  print "#define KIT_LOOKS_AHEAD " (looks_ahead ? 1 : 0)
  print "#define KIT_INPUT_TYPE " type[1]
  print "#define KIT_INPUTS " size[1]
  print "#define KIT_TARGET_TYPE " (learns ? type[2] : "float")
  print "#define KIT_TARGETS " (learns ? size[2] : 0)
  print "#define KIT_OUTPUT_TYPE " type[arguments]
  print "#define KIT_OUTPUTS " size[arguments]
  print "#define KIT_STORED_BYTES " size[sizes]
  print "#define kit_state " prefix "_state"
  print "#define kit_reset " prefix "_reset"
  print "#define kit_restore " prefix "_restore"
  print "#define kit_status_text " prefix "_status_text"
  print "#define kit_step(state, input, target, output) \\"
  print "  " prefix "_step(state, input, " (learns ? "target, " : "") "output)"
}
