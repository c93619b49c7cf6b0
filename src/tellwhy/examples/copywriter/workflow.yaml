name: copywriter
description: Write advertising copy for a product, and grade it until it is good enough.
uses: steps.py
start: brief
escape: hand_over
on_error: {degradable: end}
states:
  brief:
    prompt: |
      From this request, copy out the product, each selling point as a short phrase, and the tone.
      Add nothing. Leave empty what it does not say.

      ${{ input }}
      ${{ results.ask_more }}
    output: Brief
    next: gather
  gather:
    tool: gather_material
    with:
      brief: ${{ results.brief }}
      request: ${{ input }} ${{ results.ask_more }}
    next:  # no rule asks for a competitor, since a product may have none
      - {when: size(result.points) == 0, to: ask_more}
      - {when: size(result.points) > 1 || size(result.facts) > 0, to: draft}
      - question: Is there enough here to write an honest advertisement?
        given: {product: "${{ results.brief.product }}", known: "${{ result }}"}
        choose: {draft: There is enough to say., ask_more: Too little is known.}
        default: ask_more
  ask_more:
    ask: "There is too little to write from. What makes ${{ results.brief.product }} worth buying?"
    next: brief
  draft:
    prompt: |
      Write an advertisement of two or three sentences for: ${{ results.brief.product }}
      Use each of these selling points word for word: ${{ results.gather.points }}
      Tone: ${{ results.brief.tone }}
      Facts that you may use: ${{ results.gather.facts }}
      Competitors, which you must not name: ${{ results.gather.competitors }}
      Write in the language of the selling points, and reply with the advertisement alone.
      ${{ kept.feedback == null ? '' : 'Start afresh. An earlier try failed: ' + kept.feedback }}
    keep: draft
    next: check
  check:
    tool: check_points
    with: {text: "${{ kept.draft }}", points: "${{ results.gather.points }}"}
    next: grade
  grade:
    parallel:
      points:
        prompt: |
          Grade from 0 to 100 how clearly this advertisement makes these selling points: ${{ results.gather.points }}
          Say in one sentence what would make them clearer.

          ${{ kept.draft }}
        output: Grade
      tone:
        prompt: |
          Grade from 0 to 100 how well this advertisement keeps this tone: ${{ results.brief.tone }}
          If no tone is given, any that suits the product will do. Say in one sentence what would improve its tone.

          ${{ kept.draft }}
        output: Grade
      appeal:
        prompt: |
          Grade from 0 to 100 how much this advertisement would make a reader want the product.
          Say in one sentence what would make it more appealing.

          ${{ kept.draft }}
        output: Grade
    keep:
      score: ${{ int((result.points.score + result.tone.score + result.appeal.score) / 3.0) }}
      feedback: ${{ result.points.feedback }} ${{ result.tone.feedback }} ${{ result.appeal.feedback }}
    progress: kept.score
    next:
      - {when: kept.score > 85 && size(results.check.missing) == 0, to: publish}
      - {when: kept.score >= 60, to: refine}
      - {when: visits.draft < 2, to: draft}
      - {to: hand_over}
  refine:
    prompt: |
      Improve this advertisement: ${{ kept.draft }}
      Feedback: ${{ kept.feedback }}
      Keep each of these selling points word for word: ${{ results.gather.points }}
      Of those, it now lacks: ${{ results.check.missing }}
      Keep this tone: ${{ results.brief.tone }}
      Reply with the advertisement alone, in the same language.
    keep: draft
    max_visits: 3
    next: check
  hand_over:
    ask: >-
      This copy is stuck at ${{ kept.score }}: “${{ kept.draft }}”
      Reply ship, or say what to change.
    keep: feedback
    next:
      - {when: "result.lowerAscii() in ['ship', '发布']", to: publish}
      - {to: refine}
  publish:
    end: ${{ kept.draft }}
