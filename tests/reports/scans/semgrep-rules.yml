rules:
  - id: eval-call
    languages: [python]
    severity: ERROR
    message: Text is evaluated as code.
    pattern: eval(...)
    metadata: {cwe: ["CWE-95: Eval Injection"], category: security}
  - id: shell-true
    languages: [python]
    severity: WARNING
    message: "The command $C goes through a shell."
    pattern: subprocess.run($C, ..., shell=True)
    metadata: {cwe: "CWE-78: OS Command Injection"}
