default: allow
rules:
  - name: mail-needs-approval
    tool: send_mail
    then: ask
    reason: A person reads each mail before it goes out.
