default: allow
rules:
  - name: look-up-first
    tool: refund
    when: "!called('lookup_order', {'order_id': args.order_id})"
    then: block
    reason: Look the order up before refunding it.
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
