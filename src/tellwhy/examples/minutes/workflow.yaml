name: minutes
description: Mail each owner the to-dos from a file of meeting notes.
uses: [steps.py, mailing.py]
policy: policy.yaml
start: read
states:
  read:
    tool: read_meeting
    with: {request: "${{ input }}"}
    next: extract
  extract:
    prompt: |
      List every to-do in these meeting notes, with its owner and its deadline.
      Copy names and deadlines exactly as they are written. Leave empty what the notes do not say.
      Look for the to-dos of each of these, and of anyone else: ${{ results.read.named }}

      ${{ results.read.notes }}
    output: Todos
    next:
      - {when: size(result.todos) == 0, to: sum_up}
      - {to: look_up}
  look_up:
    tool: address_todos
    with:
      todos: ${{ results.extract.todos }}
      contacts: ${{ results.read.contacts }}
      earlier: ${{ results.look_up }}
      reply: ${{ results.clarify }}
    next:
      - {when: result.question != null, to: clarify}
      - {when: size(result.mails) == 0, to: sum_up}
      - {to: send}
  clarify:
    ask: ${{ results.look_up.question }}
    next: look_up
  send:
    tool: send_mail
    with:
      to: ${{ results.look_up.mails[visits.send].to }}
      subject: ${{ results.look_up.mails[visits.send].subject }}
      body: ${{ results.look_up.mails[visits.send].body }}
    on_error:
      refused: tick_off  # the other mails still go out
      degradable: tick_off
      retriable: {retries: 3, then: ask}
    next: tick_off
  tick_off:
    tool: add_to_report
    with:
      report: ${{ results.tick_off }}
      to: ${{ results.look_up.mails[visits.send - 1].to }}
      outcome: "${{ result != null ? result : 'not sent. ' + error.message }}"
    next:
      - {when: visits.send < size(results.look_up.mails), to: send}
      - {to: sum_up}
  sum_up:
    tool: sum_up
    with:
      report: ${{ results.tick_off }}
      named: ${{ results.read.named }}
      todos: ${{ results.extract.todos }}
    next: done
  done:
    end: ${{ result }}
