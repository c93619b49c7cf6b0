default: allow
history: conversation
rules:
  - name: no-guessed-amounts
    tool: refund
    when: source.amount == 'none'
    then: block
    reason: The amount must come from the customer or from the order.
  - name: large-refund
    tool: refund
    when: total('refund.amount') + args.amount > 500
    then: block
    reason: Refunds over 500 go through finance.
  - name: second-pair-of-eyes
    tool: refund
    when: args.amount > 100
    then: ask
    reason: A refund over 100 needs a person's approval.
